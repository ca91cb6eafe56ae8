# python recipes/train.py trainer=ddp
defaults: [default]

strategy: ddp
accelerator: ${cuda_or_cpu:}
devices: ${process_count:${.accelerator}}  # every GPU, or two CPU processes
