from .trainer.session import RolloutSession as RolloutSession
