# @package monitors.not_in_optimizer
# Finds trainable parameters that no optimizer holds.
defaults: [/monitorkit/base]
source: check
stats: [not_in_optimizer]
when:
  above: 0
  hint: Give the optimizer all that should train, and freeze the rest with requires_grad_(False).
then: [report]
every: 1
start: 0
stop: 10
