_target_: sg.methods.Corrected
learn_scale: true  # shrink the SG to fit the true gradient
damping: true  # use only the share of a late residual that still holds
every: 1  # one batch in so many gets its true gradient
fit_critic: false  # fit a critic to the true gradient too; other predictors always are
predictor_lr_factor: 1.0
refresh: 1
