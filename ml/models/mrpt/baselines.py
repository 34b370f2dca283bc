"""Baseline networks for MRPT: MLP, TCN and iTransformer. They share its head and read only the one-bar branch."""

from abc import abstractmethod
from typing import TYPE_CHECKING

from purgeline.ml.models.mrpt.layout import BranchLayout
from purgeline.ml.models.mrpt.params import ITransformerParams, PathMlpParams, TcnParams
from purgeline.ml.models.mrpt.stepwise import StepwiseModel

if TYPE_CHECKING:
    from torch import nn

    from purgeline.ml.training.network import TrainableNetwork


class BaselineNetworkModel(StepwiseModel):
    """A path network whose trunk encodes the one-bar branch as a single vector."""

    params: PathMlpParams | TcnParams

    @property
    def micro_batch_size(self) -> int:
        return 128

    @abstractmethod
    def build_trunk(self, branch: BranchLayout) -> "nn.Module":
        """Return a module that maps windows of `branch`, of shape (rows, length, columns), to (rows, width)."""

    def build_network(self) -> "TrainableNetwork":
        from purgeline.ml.networks.paths.baselines import PooledBody
        from purgeline.ml.networks.paths.network import PathNetwork

        layout = self.layout
        width = self.params.width
        return PathNetwork(
            PooledBody(self.build_trunk(layout.branches["fine"]), width, layout), layout, width, self.params.head
        )


class PathMlp(BaselineNetworkModel):
    """A multilayer perceptron on the last bars, with MRPT's head."""

    type_id = "purgeline.ml.models.mrpt.rivals.PathMlp"
    params_type = PathMlpParams
    params: PathMlpParams

    def build_trunk(self, branch: BranchLayout) -> "nn.Module":
        from purgeline.ml.networks.paths.baselines import MlpTrunk

        return MlpTrunk(branch, self.params.width, self.params.layers, self.params.dropout)


class Tcn(BaselineNetworkModel):
    """A temporal convolutional network on the last bars, with MRPT's head."""

    type_id = "purgeline.ml.models.mrpt.rivals.Tcn"
    params_type = TcnParams

    def build_trunk(self, branch: BranchLayout) -> "nn.Module":
        from purgeline.ml.networks.paths.baselines import TcnTrunk

        return TcnTrunk(branch, self.params.width, self.params.dropout)


class ITransformer(BaselineNetworkModel):
    """A transformer across the features of the last bars, with MRPT's head."""

    type_id = "purgeline.ml.models.mrpt.rivals.ITransformer"
    params_type = ITransformerParams
    params: ITransformerParams

    def build_trunk(self, branch: BranchLayout) -> "nn.Module":
        from purgeline.ml.networks.paths.baselines import ITransformerTrunk

        return ITransformerTrunk(branch, self.params.shape)
