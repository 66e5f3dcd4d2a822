# nanoGPT's small character model, with the settings that its README gives for a CPU.
# Its layers keep GPT-2's biases, as with nanoGPT's --bias=True. `freeze: bias` holds them at 0.
# Run prepare.py first. The paths are relative to the folder that you run both in.
task: causal-lm
model: runs/shakespeare/untrained
from_scratch: true
train_data: runs/shakespeare/train.bin
eval_data: runs/shakespeare/val.bin
output_dir: runs/shakespeare/run

max_length: 65  # nanoGPT's block of 64 has 64 targets, and so spans 65 characters.
global_batch_size: 12
max_steps: 2000
eval_steps: 500

learning_rate: 1e-3
min_learning_rate: 1e-4
lr_scheduler: cosine
warmup_steps: 100
adam_betas: 0.9,0.99
weight_decay: 0.1
max_grad_norm: 1.0
