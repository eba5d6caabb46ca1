"""Builds `<name>.release`: the file to ship, with a sign-off that says what it passed, if all its gates hold.

A *gate* is a test of that file, or a contract on it. In the sign-off it is each limit that those check. `gates` runs
them, `sign_off` turns their reports into data and `page` shows that. `firmware` writes the files for a microcontroller.

Nothing is written unless every gate passed on exactly the bytes that ship. The same inputs give the same bytes, so
nothing here holds a time, a latency or an absolute path. Nothing holds a sample of the user's either.
"""
