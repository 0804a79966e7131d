"""`python -m veridical`."""

from veridical.cli import main

raise SystemExit(main())
