"""Small, randomly initialised Chronos models, saved by the reference implementation."""

import torch
from chronos.chronos2 import Chronos2Model
from chronos.chronos2.config import Chronos2CoreConfig
from chronos.chronos_bolt import ChronosBoltModelForForecasting
from transformers import T5Config

SERIES_CONFIG = {"context_length": 512, "input_patch_size": 16, "input_patch_stride": 16, "use_reg_token": True}


def write_bolt(directory, **series_config):
    series_config = SERIES_CONFIG | {"prediction_length": 16, "quantiles": [0.1, 0.5, 0.9]} | series_config
    sizes = {"d_model": 16, "d_ff": 32, "d_kv": 4, "num_heads": 3, "num_layers": 2, "num_decoder_layers": 3}
    config = T5Config(**sizes, vocab_size=2, relative_attention_max_distance=20, chronos_config=series_config)
    config.decoder_start_token_id = 0
    config.chronos_pipeline_class = "ChronosBoltPipeline"
    _save_model(ChronosBoltModelForForecasting, config, directory)


def write_chronos2(directory, **series_config):
    levels = [tenth / 10 for tenth in range(1, 10)]
    config = Chronos2CoreConfig(d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=3, initializer_factor=1.0)
    config.chronos_config = (
        SERIES_CONFIG | {"output_patch_size": 16, "quantiles": levels, "use_arcsinh": True} | series_config
    )
    config.chronos_pipeline_class = "Chronos2Pipeline"
    _save_model(Chronos2Model, config, directory)


def _save_model(architecture, config, directory):
    """Save a model with perturbed gains and biases. At their defaults of 1 and 0, a reader could omit them and pass."""
    torch.manual_seed(0)
    model = architecture(config)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(directory)
