# CAFM-YOLOv8n for a CPU and no COCO weights. Give healthy plants with --backgrounds.
model: yolov8
size: n
p2: true
cafm: true
imgsz: 256
start_imgsz: 128
epochs: 44
batch: 16
optimizer: Muon
lr: 0.008
weight_decay: 0.05
warmup_epochs: 1
class_weight: 1.5
close_mosaic: 5
any_way_up: true
balance: true
teacher: vit_small_patch14_dinov2.lvd142m  # 88 MB, Apache-2.0
teacher_weight: 32
background_share: 0.1
fitness: map50
validate_every: 4
