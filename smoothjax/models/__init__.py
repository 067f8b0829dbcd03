from smoothjax.models._lenet import LeNet
from smoothjax.models._mlp import MLP
from smoothjax.models._resnet import ResNet
