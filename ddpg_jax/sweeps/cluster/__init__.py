"""Several processes that run one sweep: finding each other, and the messages between them."""
