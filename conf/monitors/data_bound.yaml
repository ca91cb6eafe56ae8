# @package monitors.data_bound
# Notes that most of the step is spent waiting for data.
defaults: [/monitorkit/base]
source: run
stats: [data_secs/step_secs]
when:
  above: 1
  patience: 4
  severity: note
  hint: Give the loader more workers, or do less work for each sample.
then: [report]
to: file
from_launch: true
every: 10
start: 9
stop: 60
