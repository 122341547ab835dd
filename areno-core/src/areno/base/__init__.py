"""What every layer needs: errors, files, processes and the config classes of the SDK."""
