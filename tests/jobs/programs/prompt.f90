! Asks for a value, as a program written for a terminal does.
program prompt
    implicit none
    real :: cutoff
    print *, 'No cutoff in the input file. Enter one:'
    read *, cutoff
    print *, cutoff
end program
