/* A folder with the parts of /sys that describe the devices and the NUMA nodes. */
#pragma once

/* Its path, without symbolic links. The first call creates it. */
const char *sysfs_root(void);
