# The sandbox's end of the relay: it listens on loopback, and carries every connection over its
# standard streams. Perl, because every Debian and Ubuntu image has it, and not all have Python.
#
# A frame is a kind (Port, Open, Data, End of file, Close), a connection, a length and the bytes.
# A relay that takes over from another is given its port, and the last connection that it counted.
use strict;
use IO::Select;
use IO::Socket::INET;

$SIG{PIPE} = 'IGNORE';
my ($port, $count) = @ARGV;
my $listener = IO::Socket::INET->new(
    LocalAddr => '127.0.0.1', LocalPort => $port, ReuseAddr => 1, Listen => 128) or die;
my ($inbox, $outbox, %open) = ('', '');
sub post { $outbox .= pack 'a N N/a', @_[0, 1], $_[2] // '' }
post 'P', $listener->sockport;
STDOUT->blocking(0);  # the supervisor cannot read while it writes, so we must never wait for it

while (1) {
    my @reading = length $outbox > 1 << 20 ? () : grep { !$_->{ended} } values %open;
    my @writing = grep { length $_->{unsent} } values %open;
    my ($readable, $writable) = IO::Select->select(
        IO::Select->new(\*STDIN, $listener, map { $_->{socket} } @reading),
        IO::Select->new(length $outbox ? \*STDOUT : (), map { $_->{socket} } @writing), undef);
    my %can_read = map { fileno $_ => 1 } @{ $readable // [] };

    if ($can_read{ fileno $listener } and my $socket = $listener->accept) {
        $socket->blocking(0);
        post 'O', ++$count;
        $open{$count} = { id => $count, socket => $socket, unsent => '' };
    }
    sysread STDIN, $inbox, 1 << 16, length $inbox if $can_read{0};
    while (length $inbox >= 9 and length $inbox >= 9 + unpack 'x5 N', $inbox) {
        my ($kind, $id, $data) = unpack 'a N N/a', $inbox;
        substr $inbox, 0, 9 + length $data, '';
        my $connection = $open{$id} or next;
        $kind eq 'D' ? ($connection->{unsent} .= $data) : ($connection->{answered} = 1);
    }
    for my $connection (values %open) {
        my ($id, $socket) = @$connection{qw(id socket)};
        if ($can_read{ fileno $socket }) {
            if (sysread $socket, my $data, 1 << 16) { post 'D', $id, $data }
            else { post 'E', $id; $connection->{ended} = 1 }
        }
        my $sent = length $connection->{unsent} ? syswrite $socket, $connection->{unsent} : 0;
        my $broken = !defined $sent && !$!{EAGAIN};
        substr $connection->{unsent}, 0, $sent // 0, '';
        my $answered = $connection->{answered} && !length $connection->{unsent};
        shutdown $socket, 1 if $answered;
        if ($broken or $answered && $connection->{ended}) { post 'C', $id; delete $open{$id} }
    }
    substr $outbox, 0, syswrite(STDOUT, $outbox) // 0, '' if length $outbox;
}
