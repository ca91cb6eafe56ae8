# python recipes/train.py
defaults:
  - _self_
  - model: gpt
  - data: text
  - trainer: default
  - logger: wandb
  - monitorkit: health  # from the installed package, as is the `monitors` group
  - experiment: null

seed: 0
