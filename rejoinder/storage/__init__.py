"""Model folders, helper models, and the record of what each model was trained on."""
