_target_: sg.methods.Local
hidden: 128
grid: 4
share_readout: false
refresh: 50
head_lr_factor: 1.0
buffer: 8
