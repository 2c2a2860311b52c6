"""The neural classifiers by name. Free of torch, so that a recipe can be checked at once."""

# Each backbone, with the tag of its ImageNet weights in timm.
BACKBONES = {
    "densenet121": "densenet121.ra_in1k",
    "densenet201": "densenet201.tv_in1k",
    "efficientnet_b0": "efficientnet_b0.ra_in1k",
    "efficientnet_b3": "efficientnet_b3.ra2_in1k",
    "efficientnet_b4": "efficientnet_b4.ra2_in1k",
    "inception_resnet_v2": "inception_resnet_v2.tf_in1k",
    "inception_v3": "inception_v3.tv_in1k",
    "mobilenetv2_100": "mobilenetv2_100.ra_in1k",
    "resnet50": "resnet50.a1_in1k",
    "resnet152": "resnet152.a1_in1k",
    "vgg16": "vgg16.tv_in1k",
    "vgg19": "vgg19.tv_in1k",
    "xception": "legacy_xception.tf_in1k",
}
ARCHITECTURES = (*BACKBONES, "lddta")


def usual_side(architecture: str) -> int:
    """The input's side in the papers."""
    return {"inception_v3": 299, "lddta": 256}.get(architecture, 224)


def least_side(architecture: str) -> int:
    """Below this, the network's last feature map would be empty."""
    return {"inception_v3": 75, "inception_resnet_v2": 75, "lddta": 190}.get(architecture, 32)
