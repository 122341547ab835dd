"""What runs inside a sandbox. It imports only the standard library, and as little as it can."""
