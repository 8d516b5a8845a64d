# Names the layer and the line that first give a NaN or an infinity.
nans: true
