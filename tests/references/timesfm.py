"""A small, randomly initialised TimesFM 2.5."""

import torch
from transformers import TimesFm2_5Config, TimesFm2_5ModelForPrediction


def write_timesfm(directory):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "horizon_length": 32, "output_quantile_len": 32}
    config = TimesFm2_5Config(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2, **sizes)
    torch.manual_seed(0)
    TimesFm2_5ModelForPrediction(config).save_pretrained(directory)
