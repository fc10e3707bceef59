! Writes a line each second to a unit that gfortran buffers.
program log
    implicit none
    integer :: step
    open(10, file='steps.log', status='replace')
    do step = 1, 14
        write(10, *) 'step=', step
        call sleep(1)
    end do
end program
