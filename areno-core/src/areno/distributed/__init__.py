"""What a single rank needs of distributed training. areno-distributed has the rest."""
