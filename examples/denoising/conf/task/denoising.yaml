_target_: denoising.Denoising
noise: 0.5
