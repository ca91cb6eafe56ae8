# python recipes/instability.py
defaults:
  - model: gpt
  - data: text
  - trainer: default
  - monitorkit: stability  # from the installed package
  - _self_

seed: 0
logger: false  # the plot is drawn from monitorkit's own record

model:
  width: 64
  depth: 3
  weight_decay: 1e-4
  independent_decay: true

data:
  context: 32

trainer:
  val_check_interval: ${.max_steps}
  limit_val_batches: 32
  enable_progress_bar: false

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.qk_layernorm: false,true
      model.lr: 3e-4,1e-3,3e-3,1e-2,3e-2,1e-1,3e-1
