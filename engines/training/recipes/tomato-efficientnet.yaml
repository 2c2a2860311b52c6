# EfficientNetB0 with AdamW, for a few hundred photos a class.
# A validation loss over so few is too noisy to steer by, so the schedule is fixed.
model: efficientnet_b0
weights: imagenet  # Fetched from Hugging Face, once: 21 MB, Apache-2.0.
epochs: 24
batch: 32
optimizer: AdamW
lr: 0.001
weight_decay: 0.05
schedule: cosine
warmup_epochs: 1
patience: 0
label_smoothing: 0.05
any_way_up: true
crop: 0.3
jitter: 0.25
bars: 0.2
