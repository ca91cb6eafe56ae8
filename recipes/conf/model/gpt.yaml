_target_: gpt.GPT
context: ${data.context}
width: 128
depth: 4
heads: 4
lr: 3e-3
weight_decay: 0.1
warmup_steps: 20
qk_layernorm: false
z_loss: 0.0
eps: 1e-8
independent_decay: false  # true: weight_decay is not multiplied by lr
