"""Assembly: joins corpora, models, helper models and trainers into the jobs that users run."""
