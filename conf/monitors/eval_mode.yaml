# @package monitors.eval_mode
# Finds dropout and batch norm layers that train in eval mode.
defaults: [/monitorkit/base]
source: check
stats: [eval_mode]
when:
  above: 0
  hint: Call model.train() after loading a pretrained model, and after each evaluation.
then: [report]
every: 25
start: 0
stop: null
