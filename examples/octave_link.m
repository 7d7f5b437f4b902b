% A link in GNU Octave, which speaks the subprocess protocol on its standard input and output.
%   e2e-keras train --channel "exec:octave-cli --quiet examples/octave_link.m" --snr-db 6 --pilots 0
1;

% Your link. Each column of x is one block.
function y = simulate_link(x, snr_db)
  y = filter([1, 0.4i], 1, x ./ max(abs(x), 1), [], 1);
  y += 10 ^ (-snr_db / 20) / sqrt(2) * complex(randn(size(y)), randn(size(y)));
end

% The rest can stay as it is. Print messages to stderr only.
fputs(stdout, "e2e-link 1 snr\n");
fflush(stdout);
while true
  header = fread(stdin, 3, "uint32", 0, "ieee-le");  % blocks, length, seed
  if numel(header) < 3
    break;
  end
  snr_db = fread(stdin, 1, "float32", 0, "ieee-le");
  iq = fread(stdin, [2, header(1) * header(2)], "float32", 0, "ieee-le");
  rand("state", header(3));
  randn("state", header(3));

  y = simulate_link(reshape(complex(iq(1, :), iq(2, :)), header(2), header(1)), snr_db);

  fwrite(stdout, [columns(y), rows(y)], "uint32", 0, "ieee-le");
  fwrite(stdout, [real(y(:)), imag(y(:))].', "float32", 0, "ieee-le");
  fflush(stdout);
end
