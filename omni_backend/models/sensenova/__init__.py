"""SenseNova-U1, whose two towers of blocks become the two stages."""
