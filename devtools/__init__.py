"""Tools that check GPU code on a CPU. They are no part of the installed package."""
