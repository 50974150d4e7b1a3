# Builds the peers into $(OUT). benches/compare runs this.
OUT ?= ../../target/compare
CFLAGS ?= -O3 -Wall -Wextra
MPICC ?= mpicc.openmpi

all: $(addprefix $(OUT)/,floor socket_floor mpi_bcast mpi_pair mpi_patterns mpi_rows mpi_window)

$(OUT)/floor: floor.c common.c common.h | $(OUT)
	$(CC) $(CFLAGS) -pthread $< common.c -o $@ -lfabric

$(OUT)/socket_floor: socket_floor.c common.c common.h | $(OUT)
	$(CC) $(CFLAGS) $< common.c -o $@

$(OUT)/mpi_%: mpi_%.c common.c common.h mpi_common.h | $(OUT)
	$(MPICC) $(CFLAGS) -pthread $< common.c -o $@

$(OUT):
	mkdir -p $@

.PHONY: all
