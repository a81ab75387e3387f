"""Speed and memory races, compile-only checks and studies."""
