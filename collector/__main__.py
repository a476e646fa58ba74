"""python -m collector"""

from collector.commands import main

main()
