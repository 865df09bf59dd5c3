"""Built-in models. Each is an nn.Sequential whose children are its natural stages."""

from sg.models.cnn import CNN
from sg.models.fcn import FCN
from sg.models.gpt import GPT
from sg.models.resnet import ResNet

__all__ = ["CNN", "FCN", "GPT", "ResNet"]
