from gemmsmith.cli import main

raise SystemExit(main())
