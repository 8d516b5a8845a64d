# Chooses a model and its recipe for the data: lenet5 for images, unet for masks, gpt for a corpus, bert for text, mixed for images beside other inputs, and tabular for other tables.
defaults:
  - lenet5
