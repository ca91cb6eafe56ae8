_target_: lightning.Trainer
default_root_dir: ${hydra:runtime.output_dir}
logger: ${logger}
accelerator: auto
devices: 1
use_distributed_sampler: false  # the data module splits each batch over the ranks
precision: 32-true
max_steps: 400
accumulate_grad_batches: 1
gradient_clip_val: 1.0
log_every_n_steps: 10
val_check_interval: 100
check_val_every_n_epoch: null  # count the interval in steps, however short the text is
limit_val_batches: 8
num_sanity_val_steps: 0
enable_checkpointing: false
enable_model_summary: false
