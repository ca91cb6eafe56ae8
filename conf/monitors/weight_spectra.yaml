# @package monitors.weight_spectra
# The largest spectral norm and the least stable rank of each block's matrices.
defaults: [/monitorkit/base]
source: param
stats: [spectral_norm, stable_rank]
layers: null
exclude: null
group_by: [block]
every: 100
start: 0
stop: null
