_target_: denoising.digits
