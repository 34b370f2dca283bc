def get_parent_ids(workspace, study):
    columns = workspace.tracer.columns(study)
    assert len({column.id for column in columns}) == len(columns)
    return {column.id: set(column.parents) for column in columns}


def test_column_graph_links_file_columns_to_predictions(recipe_workspace):
    lab = get_parent_ids(recipe_workspace, "lab")
    ceiling = get_parent_ids(recipe_workspace, "ceiling")
    assert lab["bars/close"] == {"file/close"}
    assert lab["features/volatility_96"] == lab["labels/return"] == lab["embeddings/4x"] == {"bars/close"}
    assert lab["features/volume_4_96"] == {"bars/volume"}
    assert lab["features/funding_rate"] == {"funding/funding_rate"}
    assert lab["models/vol-table"] == {"features/volatility_96", "labels/return"}
    assert lab["predictions/vol-table"] == {"models/vol-table"}
    assert "embeddings/16x" in lab["models/location-scale-tokens"]
    assert ceiling["features/breadth_5m"] == {"bars/market_breadth"}
    assert ceiling["features/session_gone"] == set()
    assert {"models/seasonal-har", "sequences/fine"} <= get_parent_ids(recipe_workspace, "paths")["models/mrpt"]


def test_plugin_feature_depends_on_all_bar_columns_and_adjustment_factors(irregular_workspace):
    parent_ids = get_parent_ids(irregular_workspace, "lab")
    assert {"bars/interest", "bars/open", "bars/price_factor"} <= parent_ids["features/level"]
    assert parent_ids["bars/volume_factor"] == {"file/split"}
