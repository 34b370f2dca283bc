# For Dagster's own commands, after a first `purgeline run`:
#   PURGELINE_WORKSPACE=DIR DAGSTER_HOME=DIR/.purgeline/dagster dagster dev -w workspace.yaml
load_from:
  - python_module:
      module_name: purgeline.definitions
      location_name: purgeline
