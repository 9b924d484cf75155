"""The models that the demo scripts train."""

from collections import OrderedDict

from torch import nn


def vgg16_bn() -> nn.Module:
    """VGG16 with batch normalisation, with torchvision's parameter names and shapes."""
    features: list[nn.Module] = []
    channels = 3
    for stage in ([64] * 2, [128] * 2, [256] * 3, [512] * 3, [512] * 3):
        for width in stage:
            features += [nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
            channels = width
        features.append(nn.MaxPool2d(2))
    classifier = nn.Sequential(
        nn.Linear(512 * 7 * 7, 4096),
        nn.ReLU(inplace=True),
        nn.Dropout(),
        nn.Linear(4096, 4096),
        nn.ReLU(inplace=True),
        nn.Dropout(),
        nn.Linear(4096, 1000),
    )
    return nn.Sequential(
        OrderedDict(
            features=nn.Sequential(*features),
            avgpool=nn.AdaptiveAvgPool2d(7),
            flatten=nn.Flatten(),
            classifier=classifier,
        )
    )


def perceptron(width: int, depth: int) -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for index in range(depth):
        layers[f"hidden{index}"], layers[f"relu{index}"] = nn.Linear(width, width), nn.ReLU()
    layers["head"] = nn.Linear(width, 10)
    return nn.Sequential(layers)
