_target_: gpt.GPT
context: ${data.context}
width: 128
depth: 4
heads: 4
lr: 3e-3
weight_decay: 0.1
warmup_steps: 20
