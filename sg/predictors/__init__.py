"""Modules that predict the gradient at a cut."""

from sg.predictors.base import Context, Predictor
from sg.predictors.choice import PredictorSpec, auto
from sg.predictors.conv import Conv
from sg.predictors.critic import Critic
from sg.predictors.linear import Linear
from sg.predictors.mlp import MLP
from sg.predictors.site import Site

__all__ = ["MLP", "Context", "Conv", "Critic", "Linear", "Predictor", "PredictorSpec", "Site", "auto"]
