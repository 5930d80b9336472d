"""Speed and accuracy compared with peer libraries. Each public module is an area with a ``main(arguments)``."""
