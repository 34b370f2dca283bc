"""The workspace's Dagster instance."""

from purgeline.resources.dagster_instance import open_instance


def test_history_stays_in_a_workspace_whose_path_has_url_and_glob_syntax(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    workspace = tmp_path / "p%20q? [a] #'b'"
    with open_instance(workspace) as instance:
        instance.add_dynamic_partitions("symbols", ["A"])
    with open_instance(workspace) as instance:
        assert instance.get_dynamic_partitions("symbols") == ["A"]
    assert {path.name for path in workspace.rglob("*.db")} == {"runs.db", "index.db", "schedules.db"}
    assert {path.name for path in tmp_path.iterdir()} <= {"cache", workspace.name}
