"""Built-in models. Each class is an nn.Sequential whose children are its natural stages."""

from sg.models.causal_lm import hugging_face
from sg.models.cnn import CNN
from sg.models.fcn import FCN
from sg.models.gpt import GPT
from sg.models.plain_cnn import PlainCNN
from sg.models.resnet import ResNet
from sg.models.rnn import RNN
from sg.models.two_rates import TwoRates

__all__ = ["CNN", "FCN", "GPT", "RNN", "PlainCNN", "ResNet", "TwoRates", "hugging_face"]
