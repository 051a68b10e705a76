#!/bin/sh
# mpirun.sh RANKS COMMAND...: mpirun on this machine alone, even as root or with too few cores.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
export OMPI_MCA_pml=ob1 OMPI_MCA_btl="${OMPI_MCA_btl:-self,vader}"
ranks=$1
shift
exec mpirun -n "$ranks" --bind-to none "$@"
