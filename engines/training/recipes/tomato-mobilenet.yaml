# MobileNetV2 with SGD, for a few hundred photos a class. So few steps need more than the paper's rate.
model: mobilenetv2_100
weights: imagenet  # Fetched from Hugging Face, once: 14 MB, Apache-2.0.
epochs: 30
batch: 32
optimizer: SGD
lr: 0.02
momentum: 0.9
weight_decay: 0.0001
schedule: cosine
warmup_epochs: 1
patience: 0
label_smoothing: 0.05
any_way_up: true
crop: 0.3
jitter: 0.25
bars: 0.2
