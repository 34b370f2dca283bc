"""The dependency graph of steps that a workspace's configuration defines."""

from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

from purgeline.assets.engine.lifecycle import StaleInputError, require_current, sort_topologically
from purgeline.assets.engine.step import Context, Step
from purgeline.assets.model_io.kinds.kind_registry import get_forecast_kind
from purgeline.assets.pipeline.dataset import build_dataset_steps
from purgeline.assets.pipeline.serving import ServingSteps, build_serving_steps
from purgeline.assets.pipeline.study import StudySteps, build_study_steps
from purgeline.assets.steps.dataset.files import FilesStep
from purgeline.assets.steps.serving.promotions import PromotionsStep
from purgeline.assets.steps.serving.refits import RefitsStep
from purgeline.assets.steps.serving.serving_model import ServingModel, get_unserved_reason
from purgeline.assets.study.resolved_study import Study
from purgeline.assets.study.settings import StudySettings
from purgeline.ml.backbones.hub import BackboneHub
from purgeline.ml.models.registry import MODELS
from purgeline.plugins import load_plugins
from purgeline.recipes import apply_recipe, list_preset_names
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.settings import look_up_name, validate_settings
from purgeline.workspace.config import add_error_context, read_workspace_config
from purgeline.workspace.record_loss import require_intact_records


class WorkspaceGraph:
    """The steps of every dataset, study and served model in the workspace at `root`, in topological order.

    Creating it raises `DataError` if a record is lost, so that no command or scheduled run builds on the loss.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.config = read_workspace_config(root)
        require_intact_records(root)
        catalog = load_plugins(root, self.config.plugins)
        self.datasets = {name: build_dataset_steps(name, dataset) for name, dataset in self.config.datasets.items()}
        self.studies: dict[str, StudySteps] = {}
        for name, raw_settings in self.config.studies.items():
            with add_error_context(f"study {name}"):
                settings = validate_settings(StudySettings, apply_recipe(raw_settings))
                # Checked before `Study` checks it, so that suggestions for a misspelt model include the recipe's
                # presets.
                model_types = dict.fromkeys([*list_preset_names(settings.recipe), *MODELS, *catalog.models])
                for entry in settings.models:
                    look_up_name(entry.type, model_types, "models")
                has_explicit_dates = "holdout" in raw_settings.get("split", ()) or isinstance(
                    settings.split.validation, datetime
                )
                study = Study(
                    name,
                    settings,
                    look_up_name(settings.dataset, self.config.datasets, "dataset"),
                    catalog,
                    has_explicit_dates,
                    get_forecast_kind,
                )
            self.studies[name] = build_study_steps(study, self.datasets[settings.dataset])
        self.groups = {name: steps.all_steps for name, steps in (self.datasets | self.studies).items()}
        schedule = self.config.schedule
        self.serving = dict[str, ServingSteps]()
        for name, steps in self.studies.items():
            if steps.study.settings.serve or (schedule and not get_unserved_reason(steps.study)):
                with add_error_context(f"study {name}"):
                    self.serving[name] = serving = build_serving_steps(
                        self.get_serving_model(name), schedule.refit if schedule else None
                    )
                self.groups[name] = sort_topologically(
                    [*steps.all_steps, *filter(None, [serving.promotions]), serving.monitoring]
                )
        self.steps = sort_topologically([step for steps in self.groups.values() for step in steps])

    def select_steps(self, names: Iterable[str]) -> list[Step]:
        """Return the steps of the datasets, studies or asset keys in `names`, with their ancestors; all if empty."""
        steps_by_name = self.groups | {step.key: [step] for step in self.steps}
        return (
            sort_topologically(
                [step for name in names for step in look_up_name(name.replace("-", "_"), steps_by_name, "run")]
            )
            or self.steps
        )

    def get_study_steps(self, name: str) -> StudySteps:
        return look_up_name(name, self.studies, "study")

    def get_serving_model(self, name: str) -> ServingModel:
        """Return the serving model of study `name`. Raise `DataError` if the study cannot issue forecasts."""
        steps = self.get_study_steps(name)
        if reason := get_unserved_reason(steps.study):
            raise DataError(f"{name} issues no forecasts: {reason}")
        return ServingModel(steps.evaluation.metrics, steps.evaluation.controls)

    @property
    def refit_steps(self) -> list[Step]:
        """The promotion steps of all served studies, with their ancestors."""
        return sort_topologically([serving.promotions for serving in self.serving.values() if serving.promotions])

    @property
    def nightly_steps(self) -> list[Step]:
        """All steps except refits and promotions."""
        return [step for step in self.steps if not isinstance(step, RefitsStep | PromotionsStep)]

    def get_stale_reason(self, step: Step) -> str | None:
        """Return why the published version of `step` is stale, or None if it is current."""
        try:
            require_current(self.context, [step])
        except StaleInputError as error:
            return str(error)
        files_steps = [ancestor for ancestor in sort_topologically([step]) if isinstance(ancestor, FilesStep)]
        changed_files = [name for ancestor in files_steps for name in ancestor.list_changed_files(self.context)]
        return f"{changed_files[0]} has changed since the last run." if changed_files else None

    @property
    def context(self) -> Context:
        """A context for reading the store outside a run."""
        return Context(self.root, "", BackboneHub(self.root, self.config.model_cache), self.config.device)
