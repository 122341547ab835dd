"""What every algorithm shares: settings, data, rewards, evaluation, saving and progress."""
