"""Speed and memory comparisons, compile-only checks and studies."""

import os

# google.auth reads this when it is imported. Without it, Orbax's client may ask a cloud metadata server who we are.
os.environ.setdefault("NO_GCE_CHECK", "true")
