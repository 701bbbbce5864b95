"""Reading interaction logs as people save them, and adding watermark users to one."""
